"""The workflow and the machines that the `plan` command's flags stand for."""

from pathlib import Path

from raise_cli import output
from service.planning.request import Billing, Rental
from service.planning.shortlist import shortlist
from simulator_client.files.catalogue import DEFAULT_INSTANCES, load_rentals, paper_catalogue
from simulator_client.files.price_lists import read_price_list
from simulator_client.workloads.arrivals import NamedDag
from simulator_client.workloads.sources import Runtimes, load_workflows, read_source


def load(
    source: str,
    runtimes: Runtimes,
    machines: Path | None,
    instances: int | None,
    billing_unit: float,
    billing: Billing,
) -> tuple[NamedDag, list[Rental]]:
    """Return the workflow, with those of its needs that the machines count, and the machines."""

    def has_needs() -> bool:
        return any(trace.needs for _, trace in read_source(source, lambda _: None))

    prices = None
    if machines is None:
        rentals = paper_catalogue(instances or DEFAULT_INSTANCES)
    elif prices := read_price_list(machines, runtimes.reference_speed, output.remark):
        rentals = prices.types
    else:
        rentals = load_rentals(machines, instances or 1, output.remark, has_needs)
    specs = [rental.machine for rental in rentals]
    [workflow] = load_workflows([source], runtimes, output.remark, with_inputs=True, needs_on=specs)
    if prices is None:
        return workflow, rentals

    types = shortlist(workflow.dag, prices.types, billing_unit, billing)
    if len(types) < len(prices.types):
        output.remark(
            f"{machines}: searching the {len(types)} of its {len(prices.types):,} types "
            "that suit this workflow best"
        )
    rentals = prices.rentals(types, instances or DEFAULT_INSTANCES)
    if len(rentals) < sum(prices.count_of(each, instances or DEFAULT_INSTANCES) for each in types):
        output.remark(f"{machines}: fewer of each type are offered, for {len(rentals)} in all")
    if billing != "span":
        output.remark(
            "A machine's idle time counts as free. To pay as a cloud bills, add --billing span, "
            "with its --billing-unit"
        )
    return workflow, rentals
