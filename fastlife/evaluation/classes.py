"""Results by class."""

from collections import Counter
from typing import Any

from fastlife.types import Label

COMMONEST = 10  # confusions


def by_class(pairs: Counter[tuple[Label, Label]]) -> dict[str, Any]:
    """From the count of each (true label, predicted label). A rate with nothing to count is None."""
    truths: Counter[str] = Counter()
    guesses: Counter[str] = Counter()
    hits: Counter[str] = Counter()
    for (truth, guess), count in pairs.items():
        truths[str(truth)] += count
        guesses[str(guess)] += count
        hits[str(truth)] += count if str(truth) == str(guess) else 0
    wrong = [(pair, count) for pair, count in pairs.most_common() if str(pair[0]) != str(pair[1])]
    return {
        "accuracy": hits.total() / truths.total(),
        "classes": {
            name: {
                "count": truths[name],
                "recall": hits[name] / truths[name] if truths[name] else None,
                "precision": hits[name] / guesses[name] if guesses[name] else None,
            }
            for name in sorted((truths | guesses).keys() - {""})
        },
        "confusions": [
            {"label": truth, "predicted": guess, "count": count} for (truth, guess), count in wrong[:COMMONEST]
        ],
    }
