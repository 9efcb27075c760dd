"""What people read about a calibration or a benchmark: tables, and the HTML page."""
