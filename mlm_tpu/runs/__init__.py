"""A run's folder, its manifest, and what may change when it resumes."""
