"""What Kiln is measured against."""
