"""Using a trained model: filling masks, embedding, scoring and predicting."""
