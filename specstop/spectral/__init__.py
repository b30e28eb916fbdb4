"""One matrix: its eigenvalues, the fit of their tail, and the calibration of C."""
