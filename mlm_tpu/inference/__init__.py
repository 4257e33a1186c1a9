"""Using a trained model: filling masks, embedding and scoring."""
