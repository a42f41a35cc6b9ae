"""Training losses: cross-entropy, divergences and knowledge distillation."""
