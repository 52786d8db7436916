# No score is claimed: this has not been trained on the dataset.
base: [regdb, plus]
average: 0.99  # the run is short
