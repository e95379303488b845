"""The update jobs: a trainer's new weights reach a server after each step.

Trainer and server share one process, and all jobs share one run of training, since making a
model and writing it take longer than all that is measured.

weights.py    The model, and what a step does to it.
followers.py  The ways to bring a server up to date.
run.py        The jobs.
"""
