"""Train weights that stay in bf16, without losing small updates or small gradients."""
