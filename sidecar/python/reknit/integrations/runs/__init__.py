"""Takes a restarted rank through the calls of `train` or `fit` that the job has finished."""
