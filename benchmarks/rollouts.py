"""How often a rollout stops an equal version, and how soon it stops a bad one, by simulation."""

from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import median

from adapter_server.releases.evidence import FALSE_STOPS, Move
from benchmarks import page
from tests.support.simulated_rollouts import Behaviour, Ending, Traffic, simulate

_TRAFFIC = {"no `user`": Traffic(), "2,000 users": Traffic(users=2000)}
_EQUAL = {
    **{f"Equal, {name}": (traffic, Behaviour()) for name, traffic in _TRAFFIC.items()},
    "Equal, 200 users": (Traffic(users=200), Behaviour()),
    "Equal, both failing 10%, every reply rated": (Traffic(rated=1), Behaviour(failures=0.1)),
}
_BAD = {
    "Fails every request": Behaviour(failures=1),
    "Fails 20%": Behaviour(failures=0.2),
    "Fails 5%": Behaviour(failures=0.05),
    "Twice as slow": Behaviour(slowdown=2),
    "30% slower": Behaviour(slowdown=1.3),
    "20% good scores": Behaviour(liked=0.2),
    "60% good scores": Behaviour(liked=0.6),
}
_EQUAL_RUNS, _BAD_RUNS = 500, 100


def run() -> list[str]:
    with ProcessPoolExecutor() as pool:

        def endings(runs: int, traffic: Traffic, **sides: Behaviour) -> list[Ending]:
            return list(pool.map(partial(simulate, traffic=traffic, **sides), range(runs)))

        equal = []
        for name, (traffic, both) in _EQUAL.items():
            found = endings(_EQUAL_RUNS, traffic, new=both, old=both)
            worse, lacking = (_share(found, move) for move in (Move.WORSE, Move.TIME_OUT))
            is_met = worse + lacking < FALSE_STOPS
            equal.append([name, f"{worse:.1%}", f"{lacking:.1%}", page.verdict(is_met)])
        bad = [
            [name, *(_how_soon(endings(_BAD_RUNS, each, new=new)) for each in _TRAFFIC.values())]
            for name, new in _BAD.items()
        ]
    return [
        page.table(["New version", "Stopped as worse", "Timed out", "Together under 5%"], equal),
        page.table(["New version", *(f"Stopped, with {name}" for name in _TRAFFIC)], bad),
    ]


def _share(endings: list[Ending], move: Move) -> float:
    return sum(each.move is move for each in endings) / len(endings)


def _how_soon(endings: list[Ending]) -> str:
    stopped = [each.requests for each in endings if each.move is not Move.ADVANCE]
    after = f", after {median(stopped):.0f} requests" if stopped else ""
    return f"{len(stopped) / len(endings):.0%}{after}"
