"""The offload jobs: a model runs or trains with only some of its weights on the GPU.

All rows share one process. Each builds its own model, and must give the resident model's bits.

cases.py  The models, the work that is timed, and the ways to offload.
run.py    Timing and checking them.
"""
