"""Small functions from Method to Method."""
