"""Networks, the tasks that they learn, and the code that trains them."""
