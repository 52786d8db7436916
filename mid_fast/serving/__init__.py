"""Using a trained model: the encoder, evaluation, galleries, adaptation and export."""
