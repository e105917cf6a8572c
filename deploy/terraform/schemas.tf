# pushweir fetches the Avro or Protobuf schema revision that a message names,
# from the project of the route's topic or subscription.

locals {
  route_codecs = {
    for key in keys(local.topics) :
    key => coalesce(try(var.route_settings[key].codec, null), try(var.settings.route_defaults.codec, null), "auto")
  }

  schema_projects = var.schema_projects != null ? var.schema_projects : toset(flatten([
    for key, t in local.topics : [var.project_id, split("/", t.topic)[1]]
    if contains(["avro", "protobuf"], local.route_codecs[key])
  ]))
}

# The smallest predefined Pub/Sub role with pubsub.schemas.get. It reads no message.
resource "google_project_iam_member" "schema_viewer" {
  for_each = local.schema_projects

  project = each.key
  role    = "roles/pubsub.viewer"
  member  = google_service_account.runtime.member
}
