"""The methods. To add one, write a file with its `Method` and name that in `METHODS`."""

from fastlife.methods import baselines, cgkd, cycle_cvae, dts, gaussian, gmm, lgaa
from fastlife.methods.method import Method

METHODS: dict[str, Method] = {
    "dts": dts.METHOD,
    "cgkd": cgkd.METHOD,
    "gmm": gmm.METHOD,
    "lgaa": lgaa.METHOD,
    "cycle-cvae": cycle_cvae.METHOD,
    "gaussian": gaussian.METHOD,
    "finetune": baselines.FINETUNE,
    "reservoir": baselines.RESERVOIR,
    "joint": baselines.JOINT,
    "lts": baselines.LTS,
}

__all__ = ["METHODS", "Method"]
