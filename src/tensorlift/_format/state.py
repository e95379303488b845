"""What the layers below `_state/` must know of a training state."""

STATE_KEY = "tensorlift.state"
