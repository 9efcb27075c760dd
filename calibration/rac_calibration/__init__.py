"""Turn a trained model and labelled images into a run: see `rac_calibration.calibrate`."""
