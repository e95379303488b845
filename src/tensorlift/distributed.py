"""Loading and saving on torch.distributed. Every rank of the group makes the same call.

When one rank fails, every rank raises, naming that rank and the cause.
"""

from tensorlift._distributed.api import load, load_into, load_state, save, save_state
from tensorlift._distributed.history import History

__all__ = ["History", "load", "load_into", "load_state", "save", "save_state"]
