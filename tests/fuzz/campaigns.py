"""Counts outcomes, and shrinks and saves what fails."""

import json
from collections import Counter
from dataclasses import asdict, dataclass, field

import numpy as np
import onnx

from tests.fuzz.graphs import retyped
from tests.fuzz.outcomes import VERDICTS


@dataclass
class Tally:
    verdicts: Counter = field(default_factory=Counter)
    hit: Counter = field(default_factory=Counter)
    refusals: Counter = field(default_factory=Counter)

    def add(self, outcome):
        self.verdicts[outcome.verdict] += 1
        self.hit.update(outcome.hit)
        self.refusals.update([outcome.kind] if outcome.verdict == "refused" else [])

    @property
    def failures(self):
        return self.verdicts["wrong"] + self.verdicts["crashed"]

    def __str__(self):
        lines = [", ".join(f"{self.verdicts[verdict]} {verdict}" for verdict in VERDICTS)]
        groups = {}
        for name, count in sorted(self.hit.items()):
            group, _, member = name.partition(" ")
            groups.setdefault(group, []).append(f"{member} {count}")
        lines += [f"{group}: {', '.join(members)}" for group, members in groups.items()]
        return "\n".join(
            lines + [f"refused {count}: {cause}" for cause, count in self.refusals.most_common()]
        )


def shrunk(trial, recipe, outcome, tries):
    """The simplest recipe found to fail as this one did, and its outcome."""
    tried = [recipe]
    while len(tried) <= tries and (one := next((one for one in recipe.simpler() if one not in tried), None)):
        tried.append(one)
        if (own := trial(one)).is_failure and own.kind == outcome.kind:
            recipe, outcome = one, own
    return recipe, outcome


def save(folder, recipe, outcome):
    """The recipe replays it here. The model and its inputs do so anywhere, but with default plans."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "recipe.json").write_text(json.dumps(asdict(recipe)) + "\n")
    (folder / "report.txt").write_text("\n\n".join([outcome.cause, str(recipe), outcome.details]))
    if recipe.kind == "function":
        return
    graph, outputs = recipe.graph()
    onnx.save(graph.model(outputs, recipe.precision[0]), folder / "model.onnx")
    for number in range(len(graph.sizes)):
        feeds = {one.name: retyped(one.arrays[number], recipe.precision[0]) for one in graph.inputs}
        np.savez(folder / f"inputs{number}.npz", **feeds)
