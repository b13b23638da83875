"""The long runs behind the tables of docs/results.md. They share their loops and baselines."""
