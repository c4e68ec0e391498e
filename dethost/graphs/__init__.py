"""All that builds or inspects a TensorFlow graph for a batch."""
