"""The workflow and the machines that the `plan` command's flags stand for."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import structs

from raise_cli import output
from raise_client._files.text import is_pipe, read_text
from service.core.dag import Dag
from service.core.errors import InvalidInputError
from service.planning.request import Billing, Rental, check_size
from service.planning.shortlist import shortlist
from simulator_client.files.catalogue import DEFAULT_INSTANCES, load_rentals, paper_catalogue
from simulator_client.files.errors import Remark, naming
from simulator_client.files.price_lists import PriceList, read_price_list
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
        if is_pipe(Path(source)):  # Looking would use it up.
            return True
        return any(trace.needs for _, trace in read_source(source, lambda _: None))

    if machines is None:
        rentals, prices = paper_catalogue(instances or DEFAULT_INSTANCES), None
    else:
        rentals, prices = read_machines(machines, runtimes, instances or 1, has_needs)
    specs = [rental.machine for rental in rentals]
    runs = load_workflows([source], runtimes, output.remark, with_inputs=True, needs_on=specs)
    workflow = runs[0] if len(runs) == 1 else _as_one(source, runs)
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


def read_machines(
    path: Path, runtimes: Runtimes, instances: int, has_needs: Callable[[], bool] = lambda: True
) -> tuple[list[Rental], PriceList | None]:
    """Return a machines file's machines, or one machine of each type and their price list."""
    with _readable_twice(path) as (file, remark):
        if prices := read_price_list(file, runtimes.reference_speed, remark):
            return prices.types, prices
        return load_rentals(file, instances, remark, has_needs), None


def _as_one(source: str, runs: list[NamedDag]) -> NamedDag:
    """Join a history's runs into one workflow. Each task's id starts with its run's number."""
    check_size([spec for run in runs for spec in run.dag.specs], 0)
    output.remark(f"{source}: its {len(runs):,} runs are planned together, all from time 0")
    specs = (
        structs.replace(
            spec,
            id=f"{number}/{spec.id}",
            parents=tuple(f"{number}/{parent}" for parent in spec.parents),
        )
        for number, run in enumerate(runs, 1)
        for spec in run.dag.specs
    )
    return NamedDag(Path(source).name, Dag(specs))


@contextmanager
def _readable_twice(path: Path) -> Iterator[tuple[Path, Remark]]:
    """Yield the file or a copy of a pipe, and a way to remark. Messages name `path` either way."""
    if not is_pipe(path):
        yield path, output.remark
        return
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as copy:
        with naming(path):
            copy.write(read_text(path))
        copy.flush()
        try:
            yield Path(copy.name), lambda text: output.remark(text.replace(copy.name, str(path)))
        except InvalidInputError as error:
            detail = error.detail.replace(copy.name, str(path))
            raise InvalidInputError(error.code, detail) from error
