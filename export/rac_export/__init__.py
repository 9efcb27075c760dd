"""Turn a run into a bundle: see `rac_export.export`."""
