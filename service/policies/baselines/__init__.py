"""The learned policies that RAISE is compared with, and its teacher."""
