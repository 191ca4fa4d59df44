"""Exports decoding as a C++ library, and builds decode.cpp on it. Neither step needs a GPU."""

import subprocess
from pathlib import Path

from model import GPT2, arguments, pretrained

import tilewright as tw


def ship(model, target, folder):
    """Returns the program, which takes a number of new tokens and then the prompt's tokens."""
    exported = tw.export(
        model.advance,
        (*model.new_state([0]), 1),
        dynamic={"count": range(1, model.config.n_positions + 1)},
        target=target,
        path=folder,
        name="gpt2",
        graph=True,
    )
    tokens, _, cache = model.new_state([0])
    program = exported.path.with_name(exported.path.name + "-decode")
    # nvcc only finds the CUDA runtime, with which the program allocates and copies.
    compiler = ["c++"] if exported.target == "cpu" else ["nvcc", "-DON_GPU"]
    subprocess.run(
        [
            *(*compiler, "-O2", Path(__file__).with_name("decode.cpp"), "-o", program),
            *(f"-DTOKENS={len(tokens)}", f"-DCACHE_BYTES={cache.nbytes}"),
            f"-DWORDS={model.config.vocab_size}",
            *(f"-I{exported.path}", exported.library, "-Xlinker", f"-rpath={exported.path}"),
        ],
        check=True,
    )
    return program


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--target", default="cpu", help="cpu, cuda or an architecture")
    parser.add_argument("-o", "--output", default="build/gpt2", help="the library's folder")
    flags = parser.parse_args()
    original, tokenizer = pretrained(flags)
    program = ship(GPT2(original), flags.target, flags.output)
    print("now run:", program, 12, *tokenizer.encode("The hardest part of writing a GPU kernel is"))
