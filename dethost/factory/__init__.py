"""Host shares: read instructions, and the `tf.data` pipelines that read them."""
