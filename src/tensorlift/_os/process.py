"""Forks, pipes, the exit status, and starting other programs."""

from tensorlift._os.system import process

after_fork = process.after_fork
fail_at_exit = process.fail_at_exit
wait_until_readable = process.wait_until_readable
is_broken_pipe = process.is_broken_pipe
python_command = process.python_command
become = process.become
