"""What loads ATB, a library of operators for transformers."""
