"""From records to a batch: parse, decode, preprocess and pad."""
