"""What the tasks on a user's own arrays, classify and regress, share. It is no task itself."""
