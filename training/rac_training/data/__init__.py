"""Images for training: splits, repeats, storage and augmentation."""
