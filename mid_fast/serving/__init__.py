"""Using a trained model: the encoder, evaluation, adaptation and export."""
