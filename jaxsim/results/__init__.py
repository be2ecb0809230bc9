"""What runs return, with their files and plots."""
