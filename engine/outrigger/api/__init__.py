"""What `import outrigger` offers. Each function imports what it needs only when it is called."""
