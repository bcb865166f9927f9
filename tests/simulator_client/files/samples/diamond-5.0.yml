pegasus: "5.0"
name: diamond
jobs:
  - type: job
    id: début
    name: split
    profiles:
      pegasus:
        runtime: "1.5"
    uses:
      - &left_in
        lfn: left.in
        type: output
        metadata: {size: 100}
      - {lfn: right.in, type: output, metadata: {size: "200"}}
  - id: left
    name: map
    profiles:
      pegasus:
        runtime: 10
    uses:
      - {<<: *left_in, type: input}
      - {lfn: left.out, type: output, metadata: {size: 30}}
  - type: pegasusWorkflow
    id: right
    file: map
    profiles:
      pegasus:
        job.runtime: 2.5
    uses:
      - {lfn: right.in, type: input}
      - {lfn: right.out, type: output, metadata: {size: 4000}}
  - type: job
    id: end
    name: join
    profiles:
      pegasus:
        runtime: 3
    uses:
      - {lfn: left.out, type: input}
      - {lfn: right.out, type: input}
jobDependencies:
  - id: début
    children: [left, right]
  - id: left
    children: [end]
  - id: right
    children: [end]
