"""Running a `SavePlan`: encode, write, commit. A process alone is a team of one rank.

Each file is written by one rank, and rank 0 commits. A step ends with an exchange, at which every
rank raises if one has failed. Each then closes its sink, which removes the files that it wrote.

1. Rank 0 opens the sink, which takes the location's lock, and checks what would be replaced. The
   others join with its ticket.
2. Each rank measures its files, and all learn how every file is stored.
3. Each rank writes its files, and syncs them.
4. Rank 0 checks that it sees all files.
5. Each rank gives up the right to remove its files.
6. Rank 0 commits, by the sink's own protocol. The others wait for that in `Team.together`.
"""

from contextlib import ExitStack, closing

from tensorlift._encodings.supply import Supply, Team
from tensorlift._format.layout import Spec
from tensorlift._progress import Progress, progress_bar
from tensorlift._save.older_weights import warn_of_older_weights
from tensorlift._save.plan import SavePlan
from tensorlift._save.replacing import check_replaceable
from tensorlift._save.write import write_in_order, write_side_by_side
from tensorlift._storage.sink import Sink


def open_sink(plan: SavePlan, team: Team) -> Sink:
    """Step 1."""
    destination, ticket = plan.destination, None
    with ExitStack() as opened:
        if team.rank == 0:
            warn_of_older_weights(destination, plan.layouts)
            sink = opened.enter_context(closing(destination.open(len(plan.layouts), plan.durable)))
            check_replaceable(destination, plan.layouts)
            ticket = sink.ticket() if team.world > 1 else None
        ticket = team.gather(ticket)[0]
        if team.rank > 0:
            sink = destination.join(ticket, plan.durable)
        opened.pop_all()
    return sink


def finish_save(plan: SavePlan, sink: Sink, supply: Supply, progress: Progress = False) -> None:
    """Steps 2 to 6."""
    plan = encode(plan, supply)
    write(plan, sink, supply, progress)
    commit(plan, sink, supply.team)


def encode(plan: SavePlan, supply: Supply) -> SavePlan:
    """Returns the plan of the files as they are stored."""
    own, layouts = plan.files_of(supply.team), list(plan.layouts)
    forms = zip(own, supply.measure(list(own.values())), strict=True)
    for theirs in supply.team.gather([(number, *form) for number, form in forms if form.records]):
        for number, specs, records in theirs:
            stored = {name: Spec(dtype, tuple(shape)) for name, (dtype, shape) in specs.items()}
            layouts[number] = layouts[number].storing(stored, records)
    return plan._replace(layouts=layouts)


def write(
    plan: SavePlan, sink: Sink, supply: Supply, progress: Progress, label: str = "Saving"
) -> None:
    own = plan.files_of(supply.team)
    with progress_bar(progress, label, sum(it.data_bytes for it in own.values())) as report:
        if sink.seekable:
            write_side_by_side(sink, own, supply, plan.durable, report)
        else:
            write_in_order(sink, own, supply, plan.checksums, report)


def commit(plan: SavePlan, sink: Sink, team: Team) -> None:
    sink.flush()
    team.gather()  # Every file is written.
    try:
        if team.rank == 0 and team.world > 1:
            sink.check_arrived(plan.layouts)
    finally:
        team.gather()  # A rank that has failed has removed its files, and is then the cause.
    team.gather()  # Rank 0 has found them all.
    sink.keep()
    team.gather()  # No rank can remove one any more.
    if team.rank == 0:
        sink.commit(plan.layouts)
