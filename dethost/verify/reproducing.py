"""Whether a user's own Loader gives the same batches, however it is run."""

import contextlib
import itertools
import json
from collections.abc import Sequence

from dethost.errors import ArgumentTypeError, Error
from dethost.loader.loader import Loader
from dethost.verify import causes, host_counts, races, replays, sightings
from dethost.verify.findings import Finding, Report, folded, listed
from dethost.verify.replays import MakeLoader, Replay
from dethost.verify.sightings import Sightings

_EMPTY = Finding(
    "no examples",
    "The loader gives no example, so nothing was checked.",
    "Look at its source's length, and at exclude.",
)


def as_loader(value: object, maker: str) -> Loader:
    if not isinstance(value, Loader):
        raise ArgumentTypeError(
            f"{maker} must return a dethost.Loader, but returned {type(value).__name__}. Return "
            "the Loader itself, without calling iterate."
        )
    return value


class Reproduction:
    """Each check rules a cause out for the next, so the first that fails is the last.

    Attributes:
        seen: By step, the batches that all runs are compared with.
    """

    def __init__(
        self, loader: Loader, make_loader: MakeLoader, counts: Sequence[int], steps: int
    ) -> None:
        self._loader, self._make_loader = loader, make_loader
        self._pickled = replays.pickled(make_loader)
        self._counts = host_counts.several_hosts(loader, counts)
        self._steps, self._missed = sightings.chosen_steps(loader, steps)
        self._leading = min(steps, len(self._steps))
        self.seen: dict[int, Sightings] = {}

    def check(self) -> Report:
        if not any(sightings.sources_at(self._loader, step) for step in self._steps):
            return Report([_EMPTY])
        checks = {
            f"Made the steps {folded(self._steps)} twice, and compared each feature.": self._twice,
            "Compared them with those of a second loader.": self._second_loader,
            f"Compared them across the host counts {listed([1, *self._counts])}.": self._on_hosts,
            "Made the first ones on several threads at once.": self._racing,
            f"Iterated over the steps {folded(range(self._leading))}, and resumed twice on the "
            "way, each time on a new loader.": self._resumed,
            f"Compared them in {replays.FRESH_PROCESSES} fresh processes, each with another hash "
            "seed.": self._in_fresh_processes,
        }
        report, idle = Report(notes=self._notes()), []
        if not self._counts:
            idle.append(self._on_hosts)
        if races.racer_count(self._loader) < 2:
            idle.append(self._racing)
        for text, check in checks.items():
            if check in idle:
                continue
            try:
                finding = check()
            except (Exception, SystemExit) as error:
                said = str(error).rstrip(".") if isinstance(error, Error) else repr(error)
                finding = Finding("pipeline error", f"{said}.", "Mend that first.")
            if finding:
                report.findings.append(finding)
                break
            report.checked.append(text)
        return report

    def _notes(self) -> list[str]:
        notes = []
        if not self._counts:
            notes.append("Host counts were not compared, since only 1 divides the batch size.")
        if self._missed:
            notes.append(
                f"These steps may hold nothing from the parts with {listed(self._missed)}."
            )
        return notes

    def _twice(self) -> Finding | None:
        loader = self._loader
        for step in self._steps:
            before = causes.global_generators()
            self.seen[step] = sightings.sightings_at(loader, step)
            # One row in between, for a counter whose period divides the batch size.
            sightings.stages_at(loader, step, 0)
            again = sightings.sightings_at(loader, step)
            if found := sightings.difference(step, self.seen[step], again):
                stages = sightings.stages_at(loader, step, found.row)
                culprit = causes.culprit_of(loader, found, stages)
                to_blame = causes.generator_to_blame(loader, step, before, self.seen[step])
                return causes.of_repeat(loader, found, culprit, to_blame)
        return None

    def _new_loader(self) -> Loader:
        return as_loader(self._make_loader(), "The function")

    def _second_loader(self) -> Finding | None:
        return self._judged(replays.replay(self._new_loader(), self.seen), None)

    def _on_hosts(self) -> Finding | None:
        findings = (host_counts.check_step(self._loader, x, self._counts) for x in self._steps)
        return next(filter(None, findings), None)

    def _racing(self) -> Finding | None:
        leading = {step: self.seen[step] for step in range(self._leading)}
        found = races.first_difference(self._loader, leading)
        return found and causes.of_race(self._loader, found)

    def _resumed(self) -> Finding | None:
        state, cuts = None, [-(-self._leading * part // 3) for part in range(4)]
        for resumes, (first, stop) in enumerate(itertools.pairwise(cuts)):
            loader = self._new_loader() if resumes else self._loader
            with loader.iterate(host_id=0, host_count=1) as batches:
                if state is not None:
                    batches.set_state(json.loads(state))
                for step in range(first, stop):
                    own = sightings.sightings_of(next(batches), loader.plan.schedule.size(step))
                    if found := sightings.difference(step, self.seen[step], own):
                        return causes.of_iterating(loader, found, resumes)
                state = json.dumps(batches.get_state())
        return None

    def _in_fresh_processes(self) -> Finding | None:
        with contextlib.closing(replays.in_fresh_processes(self._pickled, self.seen)) as results:
            for seed, result in results:
                if isinstance(result, str):
                    message = f"A fresh process with PYTHONHASHSEED={seed} {result}."
                    hint = "The function must make its loader without this process's help."
                    return Finding("pipeline error", message, hint)
                if finding := self._judged(result, seed):
                    return finding
        return None

    def _judged(self, replay: Replay, hash_seed: int | None) -> Finding | None:
        loader = self._loader
        of_settings = causes.of_settings(
            replays.description_of(loader), replay.described, hash_seed
        )
        if replay.deviation is None:
            return of_settings
        found, stages = replay.deviation
        if of_settings:
            return of_settings._replace(
                message=f"{of_settings.message} {causes.located(loader, found)}"
            )
        culprit = causes.culprit_of(loader, found, stages)
        if hash_seed is None:
            return causes.of_new_loader(loader, found, culprit)
        return causes.of_process(loader, found, culprit, hash_seed)
