"""All communication between processes, and the division of the data among them."""
