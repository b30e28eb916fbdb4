"""One trajectory: phases, stop rules, the ranking of matrices and backtests."""
