# Nothing that holds messages is deleted without allow_deletion or force_destroy.
#
# The provider's deletion_policy refuses only when the subscription's turn
# comes, after its grants and alerts are gone. So each guard depends on all the
# other resources: Terraform deletes it first, and its failure stops the rest.
# Both read the state, so a new setting takes effect only once it is applied.

locals {
  deletion_policies = { for key, t in local.topics : key => var.force_destroy || t.allow_deletion ? "DELETE" : "PREVENT" }
}

resource "terraform_data" "subscription_guard" {
  for_each = local.topics

  input = local.deletion_policies[each.key]

  # The arguments whose change replaces the subscription.
  triggers_replace = {
    project = var.project_id
    name    = each.value.subscription
    topic   = each.value.topic
    filter  = each.value.filter == null ? "" : each.value.filter
    ordered = each.value.ordered
  }

  # The commands are valid in sh and in cmd.exe. A key has only letters, digits and hyphens.
  provisioner "local-exec" {
    when    = destroy
    quiet   = true
    command = self.input == "DELETE" ? "exit 0" : "echo Refusing to delete the backlog or dead letters of topics.${each.key}. Revert the change, and first apply allow_deletion = true on that entry or force_destroy = true on the module. && exit 1"
  }

  depends_on = [
    google_pubsub_subscription_iam_member.dead_letter_subscriber,
    google_monitoring_alert_policy.this,
    google_monitoring_alert_policy.quarantine,
    google_project_iam_member.collector,
  ]
}

# The service's own deletion_protection refuses only after the subscriptions are gone.
resource "terraform_data" "service_guard" {
  input = var.deletion_protection == true

  triggers_replace = {
    project = var.project_id
    name    = var.name
    region  = var.region
  }

  provisioner "local-exec" {
    when    = destroy
    quiet   = true
    command = self.input ? "echo Refusing to delete the service. First apply deletion_protection = false. && exit 1" : "exit 0"
  }

  depends_on = [terraform_data.subscription_guard]
}
