"""Live state: the tensors that all ranks have alike, which one rank lends to another."""
