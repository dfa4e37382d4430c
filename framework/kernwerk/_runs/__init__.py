"""What surrounds every task: its folder, its report, its logger and the terminal."""
