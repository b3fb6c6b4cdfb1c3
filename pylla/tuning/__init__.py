"""Rules that choose hyperparameters from data. They import no posterior."""
