"""Publishing a data set: pseudonymous paths, labels, the manifest, batches of arrays and face retention."""
