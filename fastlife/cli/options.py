"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fastlife.errors import InputError

Run = Annotated[Path, Argument(help="The run folder.", show_default=False)]
SOURCE = "A folder, zip or tar of images, a .npy or .npz file, a folder of idx files, or a name such as mnist."
Source = Annotated[str, Argument(help=SOURCE, show_default=False)]
Sources = Annotated[list[str], Argument(help=SOURCE, show_default=False)]
Json = Annotated[bool, Option("--json", help="Print one JSON object, and nothing else, on standard output.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Backend = Annotated[str, Option(help="auto, reference, cpp or triton.")]
Output = Annotated[Path, Option("--output", "-o", help="The file to write.")]
Count = Annotated[int, Option("--count", "-n", min=1, max=4096, help="How many images.")]
Frames = Annotated[int, Option(min=2, max=64, help="Pictures a row.")]
Teacher = Annotated[bool, Option("--teacher", help="Ask the teacher's experts in place of the student.")]
Expert = Annotated[int | None, Option(help="Use this expert alone.")]
Size = Annotated[int, Option(help="Image side: 32, 64 or 128.")]
Channels = Annotated[int, Option(help="3 for colour, 1 for grey.")]
FEATURES = "appearance, pixels, or a timm model such as resnet18@64 or inception_v3.tv_in1k."
METHODS = "dts, cgkd, gmm, lgaa, cycle-cvae or gaussian; or a baseline: finetune, reservoir, joint or lts."
LabelFile = Annotated[str | None, Option(metavar="FILE.csv", help="Labels by file name, in place of the source's own.")]
Bits = Annotated[int | None, Option(min=1, max=16, help="The depth of data that is stored in 16-bit files.")]
SkipUnreadable = Annotated[bool, Option("--skip-unreadable", help="Name the files that cannot be read, and go on.")]
Retraining = Annotated[int | None, Option("--steps", help="Updates for each network that has to be trained again.")]


def one_label(given: list[str] | None) -> str | None:
    """Of a repeated option, the parser alone would keep the last value in silence."""
    if given and len(given) > 1:
        raise InputError("--label takes one label; run the command once for each")
    return given[0] if given else None
