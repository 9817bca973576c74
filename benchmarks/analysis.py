"""An ordinary analysis in 50 cells, for `notebook.py`: load a table of 100 MB, look, clean, sum up, draw and fit."""

import numpy as np
import pandas as pd

ROWS = 1_200_000


def write_table(folder):
    """Write the orders as CSV. They take about 100 MB as a pandas frame."""
    random = np.random.default_rng(0)
    price = random.lognormal(3, 0.8, ROWS).round(2)
    price[random.random(ROWS) < 0.02] = np.nan
    days = pd.date_range("2022-01-01", periods=1000).strftime("%Y-%m-%d")
    columns = {
        "order": np.arange(ROWS),
        "date": random.choice(days, ROWS),
        "customer": random.integers(0, 50_000, ROWS),
        "region": random.choice(["north", "south", "east", "west"], ROWS),
        "product": random.choice([f"item {number}" for number in range(200)], ROWS),
        "quantity": random.integers(0, 12, ROWS),
        "price": price,
        "discount": random.choice([0, 0.05, 0.1, 0.25], ROWS),
    }
    pd.DataFrame(columns).to_csv(path := folder / "orders.csv", index=False)
    return path


CELLS = """
import numpy as np; import pandas as pd; import matplotlib.pyplot as plt
pd.set_option("display.max_columns", 30)
df = pd.read_csv("orders.csv")
df.head()
df.shape
df.info()
df.describe()
df.isna().sum()
df["region"].value_counts()
df["product"].nunique()
df.duplicated("order").sum()
df["date"] = pd.to_datetime(df["date"])
df["price"] = df["price"].fillna(df.groupby("product")["price"].transform("median"))
df = df[df["quantity"] > 0]
df["region"] = df["region"].str.title()
df["revenue"] = df["quantity"] * df["price"] * (1 - df["discount"])
df["month"] = df["date"].dt.to_period("M")
df.sample(5)
df["revenue"].quantile([0.01, 0.5, 0.99])
cap = df["revenue"].quantile(0.999)
df["revenue"] = df["revenue"].clip(upper=cap)
df["revenue"].plot.hist(bins=50); plt.show()
by_region = df.groupby("region")["revenue"].agg(["sum", "mean", "count"])
by_region
by_region["sum"].plot.bar(); plt.show()
monthly = df.groupby("month")["revenue"].sum()
monthly.plot(); plt.show()
monthly.pct_change().describe()
pivot = df.pivot_table(index="month", columns="region", values="revenue", aggfunc="sum")
pivot.tail()
pivot.plot(); plt.show()
top = df.groupby("product")["revenue"].sum().nlargest(10)
top
df[["quantity", "price", "discount", "revenue"]].corr()
pd.crosstab(df["region"], df["discount"], normalize="index")
customers = df.groupby("customer").agg(orders=("order", "count"), spent=("revenue", "sum"), last=("date", "max"))
customers["idle"] = (df["date"].max() - customers["last"]).dt.days
customers["tier"] = pd.qcut(customers["spent"], 4, labels=list("DCBA"))
customers.sort_values("spent", ascending=False).head(10)
df = df.merge(customers[["tier"]], left_on="customer", right_index=True)
df.groupby(["tier", "region"], observed=True)["revenue"].mean().unstack()
customers.plot.scatter("orders", "spent", s=2); plt.show()
from sklearn.linear_model import LinearRegression; from sklearn.model_selection import train_test_split
X, y = customers[["orders", "idle"]], customers["spent"]
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)
model = LinearRegression().fit(X_train, y_train)
model.score(X_test, y_test)
plt.hist(y_test - model.predict(X_test), bins=40); plt.show()
customers.to_csv("customers.csv")
print(f"{len(df):,} orders brought {df['revenue'].sum():,.0f}")
""".strip().splitlines()
