"""Each method's seeded losses and outputs. Run it to record them again after a deliberate change of the maths."""

import json
from pathlib import Path

from fastlife.data import scenarios
from helpers import METHODS, tasks, tiny

RECORD = Path(__file__).parent / "fixtures" / "seeded.json"
PAPER = {"preset": "paper", "features": "pixels", "check_images": 32, "width": 2, "student_width": 2}
CASES = {method: (method, {}) for method in [*METHODS, "finetune", "lts", "reservoir"]}
CASES |= {f"{method}, paper": (method, PAPER) for method in METHODS}
CASES |= {
    "merging": ("dts", {"max_experts": 2, "solvers": True}),
    "removal": ("cgkd", {"max_experts": 2, "pruning": "remove", "expert": "vae"}),
    "disentangled": ("dts", {"disentangle": True, "decoder_sees_expert": True, "rule": "se", "check_images": 32}),
    "few labels": ("lgaa", {}),
    "translation": ("gmm", {}),
}


def run(case):
    """Two domains, a few more images of the first, and a third domain with a rare label."""
    method, settings = CASES[case]
    # At its usual rate, a critic turns the rounding that differs between processors into whole steps.
    learner, losses = tiny(method, critic_learning_rate=1e-6, **settings), []
    first, second, third = (task.sample(340) for task in tasks())
    for task in first[:300], second[:300], first[300:], third[:100]:
        labels = ["rare" if task.name == third.name and i < 2 else label for i, label in enumerate(task.labels)]
        if case == "few labels":
            labels[40:] = [None] * len(labels[40:])
        targets = scenarios.inverted(task) if case == "translation" else None
        learner.learn(
            task, labels, 3, targets=targets, callbacks=[lambda e: losses.extend(e.get("losses", {}).values())]
        )
    images = tasks("test")[1][:1]
    return learner, {
        "experts": [task["expert"] for task in learner.tasks],
        "losses": losses,
        "latent": learner.encode(images)[0].tolist(),
        "reconstruction": learner.reconstruct(images).mean((0, 1, 2))[::4].tolist(),
    }


if __name__ == "__main__":
    rounded = json.loads(
        json.dumps({case: run(case)[1] for case in CASES}), parse_float=lambda x: float(f"{float(x):.5g}")
    )
    RECORD.write_text("{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in rounded.items()) + "\n}\n")
