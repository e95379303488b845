"""Uses an installed tensorlift that has none of its extras."""

import importlib.metadata
import importlib.resources
import subprocess
import sys
import tempfile

import tensorlift

header = b'{"w":{"dtype":"U8","shape":[3],"data_offsets":[0,3]}}'
with tensorlift.open(len(header).to_bytes(8, "little") + header + b"\1\2\3") as checkpoint:
    tensors = checkpoint.load(framework="numpy")
assert tensors["w"].tolist() == [1, 2, 3]
assert checkpoint.report.route == "host"
assert (importlib.resources.files(tensorlift) / "py.typed").is_file()

package = importlib.metadata.distribution("tensorlift")
assert "Wenzel Jakob" in (notice := package.read_text("licenses/NOTICE"))  # nanobind's author.
assert "robin-map" in notice
shown = subprocess.check_output([sys.executable, "-m", "tensorlift", "--version"], text=True)
assert shown.split() == ["tensorlift", package.version]

with tempfile.TemporaryDirectory() as folder:
    tensorlift.save(tensors, f"{folder}/a")
    for command in ("inspect a", "convert a b --checksums", "verify b", "diff a b", "doctor b"):
        program = [sys.executable, "-m", "tensorlift", *command.split()]
        subprocess.run(program, cwd=folder, check=True, stdout=subprocess.DEVNULL)
