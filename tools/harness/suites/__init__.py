"""What is measured. Each suite has a `SUITE` of cases, or a `main` of its own."""
