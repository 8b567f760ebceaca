"""What a boundary need not work out again, while the models and optimizers have the same parts."""
