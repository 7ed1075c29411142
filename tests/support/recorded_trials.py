"""Every candidate of a small space, as measured on two CPU ranks, to replay searches on."""

import json
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low

from outrigger.tuning.search import Result, Search
from outrigger.tuning.search_space import Candidate

RECORDING = Path(__file__).with_name("recorded_trials.json")


def search_through(search, try_one):
    """Return the results of a whole search."""
    results = []
    while candidate := search.next(results):
        assert candidate not in [result.candidate for result in results]
        results.append(try_one(candidate))
    return results


@dataclass
class Recording:
    own: Candidate
    predicted: dict[Candidate, int]
    results: dict[Candidate, Result]

    @classmethod
    def read(cls, file=RECORDING):
        stored = json.loads(file.read_text())
        recording = cls(Candidate(**stored["own"]), {}, {})
        for trial in stored["trials"]:
            candidate = Candidate(**trial.pop("candidate"))
            recording.predicted[candidate] = trial.pop("predicted")
            recording.results[candidate] = Result(candidate, **trial)
        # A forked rank does not count the libraries' pages that only its parent has touched.
        unseen = median_low(recording.predicted[c] - r.peak for c, r in recording.results.items())
        recording.predicted = {c: peak - unseen for c, peak in recording.predicted.items()}
        return recording

    def limits(self):
        """Return budgets that all of the candidates fit in, and half, and a quarter."""
        peaks = sorted(result.peak for result in self.results.values())
        return [peaks[len(peaks) // part - 1] for part in (1, 2, 4)]

    def fitting(self, limit):
        return [result for result in self.results.values() if result.peak <= limit]

    def replay(self, limit):
        """Return the search's pick, and how many trials it took."""
        search = Search(self.own, self.predicted, limit)
        results = search_through(search, self.results.__getitem__)
        return search.best(results), len(results)
