"""What-if: pods are judged and placed on a snapshot of the model."""
