"""The work behind the command line's verbs. Only pickles and GPUs need torch."""
